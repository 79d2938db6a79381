"""CPU schedules. Importing any module here imports TVM."""
