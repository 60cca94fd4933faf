"""Writing results as labels, images, video, tables, datasets, events and the HTML report."""
