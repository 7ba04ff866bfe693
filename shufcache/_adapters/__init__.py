"""Support code for the framework modules."""
