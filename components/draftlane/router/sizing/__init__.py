"""How many workers a lane needs: it fits what a step costs, and replays the traffic. Pure."""
