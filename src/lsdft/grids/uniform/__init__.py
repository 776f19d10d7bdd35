"""Real-space grids: collocation, integration and Fourier transforms."""
