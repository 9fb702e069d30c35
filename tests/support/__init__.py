"""What the tests of whole jobs share."""
