"""Running a chat template, and learning from it how its model thinks and calls tools."""
