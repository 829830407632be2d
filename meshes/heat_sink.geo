// A heat sink in metres: six fins on a base of 40 by 40 by 4 mm, over a chip of 8 by 8 by 2 mm.
SetFactory("OpenCASCADE");
DefineConstant[refinement = 1];

Box(1) = {-0.02, -0.02, 0, 0.04, 0.04, 0.004};
For i In {0:5}
  Box(2 + i) = {-0.02 + 0.0077 * i, -0.02, 0.004, 0.0015, 0.04, 0.025};
EndFor
BooleanUnion(8) = { Volume{1}; Delete; }{ Volume{2:7}; Delete; };
Box(9) = {-0.004, -0.004, -0.002, 0.008, 0.008, 0.002};
Point(1000) = {0, 0, -0.002}; // The hottest point is a node.
BooleanFragments{ Volume{8, 9}; Point{1000}; Delete; }{}

e = 1e-4;
Physical Surface("cooled", 1) = Surface In BoundingBox{-1, -1, 0.004 - e, 1, 1, 1};
Physical Volume("sink", 2) = {8};
Physical Volume("chip", 3) = {9};

// Cells grow with their distance from the chip.
Field[1] = MathEval;
Field[1].F = "0.0007 + 0.25 * Max(Sqrt(x^2 + y^2 + 4 * z^2) - 0.006, 0)";
Background Field = 1;
Mesh.MeshSizeExtendFromBoundary = 0;
Mesh.MeshSizeMax = 0.0026;
Mesh.MeshSizeFactor = 1 / refinement;
