// The unit square less a disc, as in Wen, Mishra and Zeinhofer (2026).
SetFactory("OpenCASCADE");

Rectangle(1) = {0, 0, 0, 1, 1};
Disk(2) = {0.40, 0.50, 0, 0.14};
BooleanDifference(3) = { Surface{1}; Delete; }{ Surface{2}; Delete; };

disc() = Curve In BoundingBox{0.2, 0.3, -0.1, 0.6, 0.7, 0.1};
walls() = Abs(Boundary{ Surface{3}; });
walls() -= disc();

Physical Curve("outer", 1) = walls();
Physical Curve("obstacle", 2) = disc();
Physical Surface("fluid", 3) = {3};

Mesh.MeshSizeMin = 0.035;
Mesh.MeshSizeMax = 0.035;
Mesh.ElementOrder = 2;
