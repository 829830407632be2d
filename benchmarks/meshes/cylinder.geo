// A channel with a cylinder whose radius can vary, in metres.
SetFactory("OpenCASCADE");
DefineConstant[radius = 0.05, refinement = 1];

Rectangle(1) = {0, 0, 0, 1, 0.41};
Disk(2) = {0.25, 0.2, 0, radius};
BooleanDifference(3) = { Surface{1}; Delete; }{ Surface{2}; Delete; };

e = 1e-4;
inlet() = Curve In BoundingBox{-e, -e, -e, e, 1, e};
outlet() = Curve In BoundingBox{1 - e, -e, -e, 2, 1, e};
walls() = Abs(Boundary{ Surface{3}; });
walls() -= {inlet(), outlet()};

Physical Curve("inlet", 1) = inlet();
Physical Curve("walls", 2) = walls();
Physical Curve("cylinder", 3) = Curve In BoundingBox{0.1, 0.05, -e, 0.4, 0.35, e};
Physical Surface("water", 4) = {3};

Mesh.MeshSizeMax = 0.03 / refinement;
Mesh.MeshSizeFromCurvature = 24 * refinement;
Mesh.ElementOrder = 2;
