"""Rendering of detections, contact sheets, plots and HTML, Markdown or LaTeX reports. No torch imports."""
