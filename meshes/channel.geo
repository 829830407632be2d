// A channel with a cylinder, in metres: the geometry of Schäfer and Turek's benchmark (1996).
SetFactory("OpenCASCADE");
DefineConstant[segments = 24]; // Around the cylinder.

Rectangle(1) = {0, 0, 0, 2.2, 0.41};
Disk(2) = {0.2, 0.2, 0, 0.05};
BooleanDifference(3) = { Surface{1}; Delete; }{ Surface{2}; Delete; };

e = 1e-4;
inlet() = Curve In BoundingBox{-e, -e, -e, e, 1, e};
outlet() = Curve In BoundingBox{2.2 - e, -e, -e, 3, 1, e};
walls() = Abs(Boundary{ Surface{3}; });
walls() -= {inlet(), outlet()};

Physical Curve("inlet", 1) = inlet();
Physical Curve("outlet", 2) = outlet();
Physical Curve("walls", 3) = walls();
Physical Surface("water", 4) = {3};
Physical Curve("cylinder", 5) = Curve In BoundingBox{0.1, 0.1, -e, 0.3, 0.3, e};

Mesh.MeshSizeMax = 0.035;
Mesh.MeshSizeFromCurvature = segments;
Mesh.ElementOrder = 2;
