// A disc in the round recess of a block, with an insulating gap of 0.001 between them.
// The disc is held at its bore, and the block at its base.
SetFactory("OpenCASCADE");
Rectangle(1) = {0, 0, 0, 1, 0.65};
Disk(2) = {0.47, 0.68, 0, 0.321};
Disk(3) = {0.47, 0.68, 0, 0.32};
Disk(4) = {0.47, 0.68, 0, 0.08};
BooleanDifference(5) = {Surface{1}; Delete;}{Surface{2}; Delete;};
BooleanDifference(6) = {Surface{3}; Delete;}{Surface{4}; Delete;};
Physical Surface("domain") = {5, 6};
Physical Curve("held") = {
  Curve In BoundingBox{-0.1, -0.1, -1, 1.1, 0.1, 1},
  Curve In BoundingBox{0.3, 0.5, -1, 0.6, 0.8, 1}
};
MeshSize{:} = 0.025;
