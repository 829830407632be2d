// A holding magnet, in metres: a permanent magnet on an iron plate with two legs, and a workpiece
// across a gap of 6 mm.
SetFactory("OpenCASCADE");
Box(1) = {-0.08, -0.07, -0.07, 0.16, 0.14, 0.14};
Box(2) = {-0.036, -0.016, -0.024, 0.072, 0.032, 0.032};
Box(3) = {-0.026, -0.016, -0.014, 0.052, 0.032, 0.022};
BooleanDifference(4) = {Volume{2}; Delete;}{Volume{3}; Delete;};
Box(5) = {-0.012, -0.012, -0.014, 0.024, 0.024, 0.022};
Box(6) = {-0.04, -0.02, 0.014, 0.08, 0.04, 0.01};
BooleanFragments{Volume{1}; Delete;}{Volume{4:6}; Delete;}

Physical Volume("yoke") = {4};
Physical Volume("workpiece") = {6};
Physical Volume("magnet") = {5};
Physical Volume("air") = {7};
Physical Surface("outer") = CombinedBoundary{Volume{:};};

MeshSize{PointsOf{Volume{:};}} = 0.035;
MeshSize{PointsOf{Volume{4:6};}} = 0.007;
