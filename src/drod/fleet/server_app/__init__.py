"""A fleet's server: it admits the clients, sends them the driver's requests, and checks their replies."""
