// The unit square, for comparison.
SetFactory("OpenCASCADE");
Rectangle(1) = {0, 0, 0, 1, 1};
Physical Surface("domain") = {1};
Physical Curve("held") = {1:4};
MeshSize{:} = 0.025;
