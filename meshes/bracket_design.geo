// An angle bracket in metres, 100 by 60 by 40 mm, whose thickness, fillet and hole can vary.
SetFactory("OpenCASCADE");
DefineConstant[thickness = 0.011, fillet = 0.009, hole = 0.007, refinement = 1];

corner = thickness + fillet;
Box(1) = {0, 0, 0, 0.100, 0.040, 0.060};
Box(2) = {corner, -0.01, thickness, 0.1, 0.06, 0.1};
Box(3) = {thickness, -0.01, corner, 0.1, 0.06, 0.1};
Cylinder(4) = {corner, -0.01, corner, 0, 0.06, 0, fillet};
Cylinder(5) = {0.065, 0.020, -0.01, 0, 0, 0.04, hole};
BooleanDifference(6) = { Volume{1}; Delete; }{ Volume{2:5}; Delete; };

e = 1e-4;
Physical Surface("wall", 1) = Surface In BoundingBox{-e, -e, -e, e, 1, 1};
Physical Surface("tip", 2) = Surface In BoundingBox{0.1 - e, -e, -e, 1, 1, 1};
Physical Volume("steel", 3) = {6};

// Cells are small where the stress peaks: at the fillet's toe and around the hole.
Field[1] = MathEval;
Field[1].F = Sprintf("%g + 0.6 * Sqrt((x - %g)^2 + (z - %g)^2)", 0.09 * fillet, corner - 0.28 * fillet, thickness + 0.04 * fillet);
Field[2] = MathEval;
Field[2].F = Sprintf("0.0016 + 0.5 * Abs(Sqrt((x - 0.065)^2 + (y - 0.02)^2) - %g)", hole);
Field[3] = Min;
Field[3].FieldsList = {1, 2};
Background Field = 3;
Mesh.MeshSizeExtendFromBoundary = 0;
Mesh.MeshSizeMax = 0.012;
Mesh.MeshSizeFactor = 1 / refinement;
Mesh.ElementOrder = 2;
