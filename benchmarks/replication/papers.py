"""The figures that the papers report, for comparison."""

# Hwang, Chun and Shin, Tables 1 to 3. A to E are clean test sets, and F to H are B to D corrupted.
EXPERIMENTS = "ABCDEFGH"
ACCURACY = (93.38, 93.81, 97.66, 87.7, 88.2, 77.29, 70.19, 47.83)
COMPACTNESS = (0.99, 0.98, 0.88, 0.86, 0.84)
SEPARABILITY = (-0.114, -0.105, -0.061, 0.001, 0.002)
ATPF = {
    "gini": (54.53, 52.62, 51.8, 59.13, 61.65, 66.33, 58.68, 73.58),
    "dsa": (53.85, 47.58, 63.79, 55.66, 60.11, 29.13, 55.82, 71.29),
    "mlsa": (52.3, 48.48, 56.94, 41.63, 61.39, 31.17, 56.96, 73.37),
    "nbc": (51.835, 56.071, 7.51, 9.45, 10.62, 52.74, 71.23, 71.18),
    "nlc": (34.818, 40.109, 3.13, 11.79, 12.26, 25.29, 49.32, 70.16),
    "fd+": (70.37, 35.46, 46.58, 35.48, 28.81, 57.57, 66.83, 49.06),
    "deepabstraction": (78.88, 71.61, 64.36, 70.13, 60.4, 78.0, 85.41, 92.39),
    "deepfpc": (87.26, 78.81, 69.06, 68.56, 58.18, 83.61, 86.08, 95.11),
    "deepfpc-angle": (82.44, 77.94, 63.92, 65.26, 55.24, 81.22, 82.39, 91.28),
    "deepfpc-distance": (72.96, 72.85, 67.04, 66.79, 49.25, 77.94, 75.89, 77.23),
}
# The nearest experiment to each data set's clean and corrupted pool.
COUNTERPARTS = {
    "fashion-mnist": {"clean": "D", "corrupted": "H"},
    "mnist": {"clean": "C", "corrupted": "G"},
    "cifar10": {"clean": "B", "corrupted": "F"},
    "cifar10-full": {"clean": "B", "corrupted": "F"},
    "cifar100": {"clean": "E"},
}

# Shao, Yang and Ren's slides, traffic signs: the true accuracy, then each method's estimate.
SIGN_POOLS = ("clean", "spatial", "half foreign", "half adversarial")
SIGN_ACCURACY = (97.34, 84.01, 51.47, 42.91)
SIGN_ESTIMATES = {
    "mlp-ensemble": (97.35, 84.14, 53.62, 41.62),
    "mp": (98.37, 79.91, 56.90, 48.86),
    "entropy": (96.21, 78.66, 58.21, 48.06),
    "temperature": (98.55, 80.04, 71.57, 68.84),
    "mp*": (98.95, 93.90, 88.61, 91.76),
}

# The same slides, ImageNet. A and B are the two user data sets, from its validation set.
IMAGENET_POOLS = ("MobileNet A", "MobileNet B", "ResNet-50 A", "ResNet-50 B")
IMAGENET_ACCURACY = (68.59, 67.91, 68.36, 67.27)
IMAGENET_ESTIMATES = {
    "mlp-ensemble": (69.33, 67.96, 68.62, 67.19),
    "mp": (72.03, 70.04, 67.65, 67.57),
    "entropy": (70.32, 71.31, 67.24, 66.94),
    "temperature": (80.94, 80.86, 77.71, 80.44),
    "mp*": (75.50, 75.39, 76.33, 76.38),
}
