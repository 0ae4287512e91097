"""What runs inside the workers. A worker loads only its own framework."""
