"""The binary format of values that cross between parties."""
