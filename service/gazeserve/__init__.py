"""Tells where on a screen a person looks, from an ordinary webcam."""
