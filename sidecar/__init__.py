"""Beside the app: notice changes, save them within the window, and report."""
