"""The MLP ensemble of Shao, Yang and Ren (2020): its options, model, training and scorer."""
