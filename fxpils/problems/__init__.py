"""The benchmark problems of Wen, Mishra and Zeinhofer (2026), on the public interface."""
