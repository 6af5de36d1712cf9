"""What a call means, apart from any back end."""
