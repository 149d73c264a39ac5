"""The server of a real fleet: the simulator's round loop, with clients that come and go."""
