// An angle bracket in metres: 100 by 80 by 40 mm, 12 mm thick, with a fillet and a hole.
SetFactory("OpenCASCADE");

Box(1) = {0, 0, 0, 0.100, 0.040, 0.080};
Box(2) = {0.027, -0.01, 0.012, 0.1, 0.06, 0.1};
Box(3) = {0.012, -0.01, 0.027, 0.1, 0.06, 0.1};
Cylinder(4) = {0.027, -0.01, 0.027, 0, 0.06, 0, 0.015};
Cylinder(5) = {0.072, 0.020, -0.01, 0, 0, 0.03, 0.009};
BooleanDifference(6) = { Volume{1}; Delete; }{ Volume{2:5}; Delete; };

e = 1e-4;
Physical Surface("wall", 1) = Surface In BoundingBox{-e, -e, -e, e, 1, 1};
Physical Surface("tip", 2) = Surface In BoundingBox{0.1 - e, -e, -e, 1, 1, 1};
Physical Volume("steel", 3) = {6};

Mesh.MeshSizeMin = 0.0046;
Mesh.MeshSizeMax = 0.0046;
Mesh.ElementOrder = 2;
