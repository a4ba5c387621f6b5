"""The drop-in for torch's DataLoader. Torch decides its order, and Ladle carries its batches."""
