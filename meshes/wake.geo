// Schäfer and Turek's channel with a cylinder (1996), in metres, with cells graded for its wake.
SetFactory("OpenCASCADE");
DefineConstant[refinement = 1];

Rectangle(1) = {0, 0, 0, 2.2, 0.41};
Disk(2) = {0.2, 0.2, 0, 0.05};
BooleanDifference(3) = { Surface{1}; Delete; }{ Surface{2}; Delete; };

e = 1e-4;
Physical Curve("inlet", 1) = Curve In BoundingBox{-e, -e, -e, e, 1, e};
Physical Curve("walls", 2) = Curve In BoundingBox{-e, -e, -e, 3, e, e};
Physical Curve("walls", 2) += Curve In BoundingBox{-e, 0.41 - e, -e, 3, 1, e};
Physical Curve("cylinder", 3) = Curve In BoundingBox{0.1, 0.1, -e, 0.3, 0.3, e};
Physical Surface("fluid", 4) = {3};

Field[1] = MathEval;
Field[1].F = "Min(0.008 + 0.14 * (Sqrt((x - 0.2)^2 + (y - 0.2)^2) - 0.05), 0.021 + 0.026 * x)";
Background Field = 1;
Mesh.MeshSizeExtendFromBoundary = 0;
Mesh.MeshSizeFactor = 1 / refinement;
Mesh.ElementOrder = 2;
