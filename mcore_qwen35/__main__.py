from mcore_qwen35.cli.main import main

if __name__ == "__main__":
    main()
