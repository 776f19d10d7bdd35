"""The methods by which one rank multiplies its blocks."""
