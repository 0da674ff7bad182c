from s3match.cli import main

main()
