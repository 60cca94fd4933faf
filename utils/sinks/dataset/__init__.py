"""`--save-dataset`: images and labels that training and labeling tools can load."""
