"""What any program needs: errors, files, seeds, memory and clean-up. No torch."""
