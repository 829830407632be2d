// A bar of 60 by 20 mm with a round notch of radius 4 mm in each side, in metres.
SetFactory("OpenCASCADE");
DefineConstant[refinement = 1];

Rectangle(1) = {-0.03, -0.01, 0, 0.06, 0.02};
Disk(2) = {0, -0.01, 0, 0.004};
Disk(3) = {0, 0.01, 0, 0.004};
BooleanDifference(4) = { Surface{1}; Delete; }{ Surface{2, 3}; Delete; };

e = 1e-4;
Physical Curve("held", 1) = Curve In BoundingBox{-1, -1, -e, -0.03 + e, 1, e};
Physical Curve("pulled", 2) = Curve In BoundingBox{0.03 - e, -1, -e, 1, 1, e};
Physical Surface("steel", 3) = {4};

// Cells grow with their distance from the notches' roots.
Field[1] = MathEval;
Field[1].F = "0.0007 + 0.15 * Sqrt(x^2 + (Abs(y) - 0.006)^2)";
Background Field = 1;
Mesh.MeshSizeExtendFromBoundary = 0;
Mesh.MeshSizeFactor = 1 / refinement;
Mesh.ElementOrder = 2;
