// A strip of 300 by 100 mm with a hole, in metres. The hole's place is measured from the middle.
SetFactory("OpenCASCADE");
DefineConstant[radius = 0.01, along = 0, across = 0, refinement = 1];

Rectangle(1) = {-0.15, -0.05, 0, 0.3, 0.1};
Disk(2) = {along, across, 0, radius};
BooleanDifference(3) = { Surface{1}; Delete; }{ Surface{2}; Delete; };

e = 1e-4;
Physical Curve("held", 1) = Curve In BoundingBox{-1, -1, -e, -0.15 + e, 1, e};
Physical Curve("pulled", 2) = Curve In BoundingBox{0.15 - e, -1, -e, 1, 1, e};
Physical Curve("hole", 3) = Curve In BoundingBox{-0.15 + e, -0.05 + e, -e, 0.15 - e, 0.05 - e, e};
Physical Point("pin", 4) = Point In BoundingBox{-1, -1, -e, -0.15 + e, -0.05 + e, e};
Physical Surface("steel", 5) = {3};

// Cells grow with their distance from the hole.
Field[1] = MathEval;
Field[1].F = Sprintf("0.07 * %g + 0.2 * (Sqrt((x - (%g))^2 + (y - (%g))^2) - %g)", radius, along, across, radius);
Background Field = 1;
Mesh.MeshSizeExtendFromBoundary = 0;
Mesh.MeshSizeMax = 0.015;
Mesh.MeshSizeFactor = 1 / refinement;
Mesh.ElementOrder = 2;
