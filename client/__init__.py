"""What runs beside training: the recorder, its ring, the agent and one package a framework."""
