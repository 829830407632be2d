// The channel of Schäfer and Turek's benchmark (1996) in metres, meshed for the force on its cylinder.
SetFactory("OpenCASCADE");
DefineConstant[refinement = 1];

Rectangle(1) = {0, 0, 0, 2.2, 0.41};
Disk(2) = {0.2, 0.2, 0, 0.05};
BooleanDifference(3) = { Surface{1}; Delete; }{ Surface{2}; Delete; };

e = 1e-4;
inlet() = Curve In BoundingBox{-e, -e, -e, e, 1, e};
outlet() = Curve In BoundingBox{2.2 - e, -e, -e, 3, 1, e};
obstacle() = Curve In BoundingBox{0.05, 0.05, -e, 0.35, 0.35, e};
walls() = Abs(Boundary{ Surface{3}; });
walls() -= {inlet(), outlet()};

Physical Curve("inlet", 1) = inlet();
Physical Curve("walls", 2) = walls();
Physical Curve("obstacle", 3) = obstacle();
Physical Surface("fluid", 4) = {3};

// Cells grow with their distance from the obstacle.
Field[1] = Distance;
Field[1].CurvesList = {obstacle()};
Field[1].Sampling = 400;
Field[2] = MathEval;
Field[2].F = "Min(0.008 + 0.3 * F1, 0.045 + 0.06 * F1)";
Background Field = 2;
Mesh.MeshSizeExtendFromBoundary = 0;
Mesh.MeshSizeFactor = 1 / refinement;
Mesh.ElementOrder = 2;
