"""HIT-UAV: thermal drone images, most of them oblique. DontCare marks ignore regions."""

dataset = dict(root="data/hit_uav", classes=("Person", "Car", "Bicycle", "OtherVehicle"))
