"""The steps of `weightport.load`: rename, derive layouts, match, explain."""
