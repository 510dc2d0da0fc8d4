"""Labelled data other than tables: images, keypoints, 3D poses and torch Datasets."""
