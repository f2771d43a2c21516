from selfreg_ray.cli import main

main()
