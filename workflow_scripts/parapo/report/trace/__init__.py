"""The verdict, summary and pages of `parapo trace`."""
