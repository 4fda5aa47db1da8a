"""What the commands show and export: the console, plot style, spreadsheets and video."""
