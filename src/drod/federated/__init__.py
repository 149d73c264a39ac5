"""Clients, the server and the messages between them. Nothing here touches a file or a network."""
