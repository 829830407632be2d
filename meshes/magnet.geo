// The cross-section of an electromagnet, in metres: a U-shaped yoke with a coil around its back,
// an armature across a gap of 3 mm, and a shield beside them.
SetFactory("OpenCASCADE");
Rectangle(1) = {-0.1, -0.1, 0, 0.2, 0.2};
Rectangle(2) = {-0.04, -0.03, 0, 0.08, 0.05};
Rectangle(3) = {-0.025, -0.015, 0, 0.05, 0.035};
BooleanDifference(4) = {Surface{2}; Delete;}{Surface{3}; Delete;};
Rectangle(5) = {-0.04, 0.023, 0, 0.08, 0.012};
Rectangle(6) = {0.052, -0.045, 0, 0.006, 0.09};
Rectangle(7) = {-0.018, -0.012, 0, 0.036, 0.01};
Rectangle(8) = {-0.018, -0.043, 0, 0.036, 0.01};
BooleanFragments{Surface{1}; Delete;}{Surface{4:8}; Delete;}

Physical Surface("yoke") = {4};
Physical Surface("armature") = {5};
Physical Surface("shield") = {6};
Physical Surface("coil in") = {7};
Physical Surface("coil out") = {8};
Physical Surface("air") = {9};
Physical Curve("outer") = CombinedBoundary{Surface{:};};

MeshSize{PointsOf{Surface{:};}} = 0.02;
MeshSize{PointsOf{Surface{4:8};}} = 0.004;
