"""Runs the ServerApp and the ClientApp, on Ray or in this process."""
