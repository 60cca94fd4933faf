"""Annotating images: shapes, label layout and fonts."""
