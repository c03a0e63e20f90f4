"""The schema of a record, the sweep folder that holds records, and the migrations of both."""
