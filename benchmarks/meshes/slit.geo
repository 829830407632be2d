// An oblique, insulated cut of zero width from the left side of the unit square to (0.7, 0.58).
// The two halves share only the line beyond its tip.
Geometry.AutoCoherence = 0;
h = 0.03;
Point(1) = {0, 0, 0, h}; Point(2) = {1, 0, 0, h}; Point(3) = {1, 1, 0, h}; Point(4) = {0, 1, 0, h};
Point(5) = {0, 0.41, 0, h}; Point(6) = {0, 0.41, 0, h};
Point(7) = {0.7, 0.58, 0, h / 10}; Point(8) = {1, 0.58, 0, h};
Line(1) = {1, 2}; Line(2) = {2, 8}; Line(3) = {8, 7}; Line(4) = {7, 5}; Line(5) = {5, 1};
Line(6) = {8, 3}; Line(7) = {3, 4}; Line(8) = {4, 6}; Line(9) = {6, 7};
Curve Loop(1) = {1:5}; Plane Surface(1) = {1};
Curve Loop(2) = {6:9, -3}; Plane Surface(2) = {2};
Physical Surface("domain") = {1, 2};
Physical Curve("held") = {1, 2, 6, 7};
