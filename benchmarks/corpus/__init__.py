"""Systems with delays, hidden state and weather, scored by the undiscounted return."""
