"""Tables and every SQL statement: the only code that knows PostgreSQL."""
