"""Links the engine to storage: reads a build as a source, and describes the pipeline that a build is made from."""
