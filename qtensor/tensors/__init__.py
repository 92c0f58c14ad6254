"""The tensor subclasses, and the aten ops that they implement."""
