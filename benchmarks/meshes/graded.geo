// A well of radius 0.0005 in the unit square. Cells grow from 0.00004 to 0.04.
SetFactory("OpenCASCADE");
Rectangle(1) = {0, 0, 0, 1, 1};
Disk(2) = {0.43, 0.56, 0, 0.0005};
BooleanDifference(3) = {Surface{1}; Delete;}{Surface{2}; Delete;};
Physical Surface("domain") = {3};
Physical Curve("held") = Boundary{Surface{3};};

Field[1] = MathEval;
Field[1].F = "Min(0.04, 0.00004 + 0.2 * Abs(Sqrt((x - 0.43)^2 + (y - 0.56)^2) - 0.0005))";
Background Field = 1;
Mesh.MeshSizeExtendFromBoundary = 0;
