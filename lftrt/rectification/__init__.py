"""Calibrates a camera rig from ordinary frames or OpenCV's calibration files. This package needs OpenCV."""
