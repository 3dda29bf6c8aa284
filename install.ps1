# Installs mcpc for the current user, or upgrades it. Requires only Python 3.9 or later.
# Written for Windows PowerShell 5.1 and PowerShell 7. Its settings are environment variables:
#
#   MCPC_BASE_URL     the base URL of mcpc.py and SHA256SUMS (default: this script's directory, then the release's URL)
#   MCPC_INSTALL_DIR  the installation directory (default: ~\.local\bin)
#   MCPC_PYTHON       the interpreter that runs mcpc (default: the first 3.11 or later on PATH, then 3.9 or 3.10)

# A single script block, so that a truncated download has no effect and `iex` defines no names in the session.
& {
    param([string]$scriptDirectory)

    trap {
        if (-not $scriptDirectory) { throw "error: $_".Replace("`n", '; ') }  # under `iex`, exit would close the user's window
        [Console]::Error.WriteLine("error: $_")
        exit 1
    }
    $ErrorActionPreference = 'Stop'
    $ProgressPreference = 'SilentlyContinue'
    $isWindowsHost = [Environment]::OSVersion.Platform -eq 'Win32NT'

    # `make dist BASE_URL=...` sets this value.
    $releaseUrl = ''

    # Print the base interpreter's path, since a shim is slow and a virtual environment may be deleted.
    # The output has three fields: whether the version is preferred, the missing modules, and the
    # path in hexadecimal UTF-8, which is ASCII in any code page. The source has no double quotes, which PowerShell 5.1 drops,
    # and no percent signs, which a .bat shim such as pyenv-win's expands.
    $probeSource = @'
import importlib.util, os, sys
assert sys.version_info >= (3, 9)
base = os.path.join(sys.base_prefix, 'python.exe' if os.name == 'nt' else 'bin/python{}.{}'.format(*sys.version_info))
path = base if sys.prefix != sys.base_prefix and os.path.exists(base) else sys.executable
missing = ', '.join(name for name in ('http', 'json', 'queue', 'shutil', 'zipfile') if not importlib.util.find_spec(name))
print(sys.version_info >= (3, 11), missing, os.fsencode(path).hex(), sep=':')
'@ -replace '\r?\n', '; '

    # With a .cmd launcher, cmd.exe parses the arguments again and interprets any & or % in them. So build an .exe
    # from the launcher stub in Python's bundled pip, and fall back to a .cmd only if there is no stub.
    $launcherBuilderSource = @'
import glob, io, os, sys, sysconfig, zipfile

MAIN = """import os, sys, zipimport
sys.path[0] = os.path.join(os.path.dirname(sys.path[0]), "mcpc.pyz")
__spec__.loader = zipimport.zipimporter(sys.path[0])
exec(__spec__.loader.get_code("__main__"))
"""
stub = {"win32": "t32", "win-arm64": "t64-arm"}.get(sysconfig.get_platform(), "t64")
try:
    wheels = glob.glob(os.path.join(glob.escape(sysconfig.get_path("stdlib")), "ensurepip", "_bundled", "pip-*.whl"))
    content = zipfile.ZipFile(wheels[0]).read(f"pip/_vendor/distlib/{stub}.exe")
except LookupError:
    python = sys.executable.replace("%", "%%")
    name, content = "mcpc.cmd", f'@"{python}" -IS "%~dp0mcpc.pyz" %*\r\n'.encode("oem")
else:
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as zip_file:
        zip_file.writestr(zipfile.ZipInfo("__main__.py"), MAIN)
    name, content = "mcpc.exe", content + f'#!"{sys.executable}" -IS\n'.encode() + archive.getvalue()
with open(os.path.join(os.path.dirname(__file__), name), "wb") as file:
    file.write(content)
print(name)
'@

    # Return the stdout of $executable, or nothing if it fails. PowerShell 5.1 treats any stderr output as an error.
    function Get-Output([string]$executable, [string[]]$arguments) {
        $ErrorActionPreference = 'Continue'
        try { $output = & $executable @arguments 2>$null } catch { return }
        if ($LASTEXITCODE -eq 0) { "$output" }
    }

    # Version 3.11 or later is preferred: older ones lack tomllib, and the 3.9 of macOS also lacks TLS 1.3.
    function Find-Python {
        $names = 'python3', 'python', 'py' + (15..9 | ForEach-Object { "python3.$_" })
        if ($env:MCPC_PYTHON) { $names = @($env:MCPC_PYTHON) }
        $fallbackPath = $incompleteMessage = $null
        foreach ($name in $names) {
            $probeResult = Get-Output $name '-I', '-c', $probeSource
            if ("$probeResult" -notmatch '^(True|False):.*:[0-9a-f]+$') { continue }
            $isPreferred, $missingModules, $hexPath = $probeResult.Split(':')
            $path = [Uri]::UnescapeDataString(($hexPath -replace '..', '%$0'))
            if ($missingModules) {
                if (-not $incompleteMessage) { $incompleteMessage = "$path has an incomplete standard library (missing modules: $missingModules)" }
            } elseif ($isPreferred -eq 'True') {
                return $path
            } elseif (-not $fallbackPath) {
                $fallbackPath = $path
            }
        }
        if ($fallbackPath) { return $fallbackPath }
        if ($incompleteMessage) {
            throw "$incompleteMessage`nhint: python3-minimal is not sufficient; on Debian or Ubuntu, run 'apt-get install python3', or set MCPC_PYTHON to another interpreter"
        }
        if ($env:MCPC_PYTHON) {
            throw "MCPC_PYTHON is '$env:MCPC_PYTHON', but mcpc needs Python 3.9 or later`nhint: set MCPC_PYTHON to the path of a supported interpreter, or unset it"
        }
        throw "mcpc needs Python 3.9 or later, and none is on PATH`nhint: install Python, or set MCPC_PYTHON to its path"
    }

    function Assert-TargetReplaceable {
        $signatures = @{ 'mcpc' = 'mcpc: use any MCP server' }
        if ($isWindowsHost) {
            $signatures += @{ 'mcpc.pyz' = $signatures['mcpc'] }
            'exe', 'cmd', 'bat', 'com', 'ps1' | ForEach-Object { $signatures["mcpc.$_"] = 'mcpc.pyz' }
        }
        foreach ($name in $signatures.Keys) {
            $path = Join-Path $installDirectory $name
            if (-not (Test-Path -LiteralPath $path)) { continue }
            if (-not [IO.File]::Exists($path) -or -not [IO.File]::ReadAllText($path).Contains($signatures[$name])) {
                throw "'$path' is another program, not mcpc`nhint: remove it, or set MCPC_INSTALL_DIR to another directory"
            }
        }
    }

    function Assert-DirectoryAllowsExecution {
        if ($isWindowsHost) { return }
        $probePath = Join-Path $tempDirectory 'probe'
        [IO.File]::WriteAllText($probePath, '')
        $accessSource = 'import os, sys; os.chmod(sys.argv[1], 0o700); print(os.access(sys.argv[1], os.X_OK))'
        if ((Get-Output $python '-IS', '-c', $accessSource, $probePath) -eq 'False') {
            throw "cannot execute files in '$installDirectory': its file system is mounted noexec; nothing was installed`nhint: set MCPC_INSTALL_DIR to a directory on another file system, or remount this one with the exec option"
        }
    }

    # Return the URL to download from, or nothing if the sources are in this script's directory.
    function Get-BaseUrl {
        if ($env:MCPC_BASE_URL) { return $env:MCPC_BASE_URL }
        if ($scriptDirectory -and [IO.File]::Exists((Join-Path $scriptDirectory 'mcpc.py'))) {
            # Only a git clone has no SHA256SUMS, and its installer has no $releaseUrl.
            if ([IO.File]::Exists((Join-Path $scriptDirectory 'SHA256SUMS')) -or -not $releaseUrl) { return }
        }
        if ($releaseUrl) { return $releaseUrl }
        throw "mcpc.py was not found in this script's directory`nhint: set MCPC_BASE_URL to the URL of a release"
    }

    function Get-Source {
        $baseUrl = Get-BaseUrl
        foreach ($name in 'SHA256SUMS', 'mcpc.py') {
            $destination = Join-Path $tempDirectory $name
            if ($baseUrl) {
                $url = $baseUrl.TrimEnd('/') + "/$name"
                try { $response = Invoke-WebRequest -UseBasicParsing -Uri $url } catch {
                    throw "cannot download ${url}: $($_.Exception.Message)`nhint: check the network connection, or set MCPC_BASE_URL to the URL of a release"
                }
                [IO.File]::WriteAllBytes($destination, $response.RawContentStream.ToArray())
            } elseif ([IO.File]::Exists((Join-Path $scriptDirectory $name))) {
                [IO.File]::Copy((Join-Path $scriptDirectory $name), $destination)
            }
        }
    }

    function Assert-Checksum {
        $checksumPath = Join-Path $tempDirectory 'SHA256SUMS'
        if (-not [IO.File]::Exists($checksumPath)) { return }
        $hash = [Security.Cryptography.SHA256]::Create().ComputeHash([IO.File]::ReadAllBytes((Join-Path $tempDirectory 'mcpc.py')))
        $checksum = [BitConverter]::ToString($hash).Replace('-', '')
        if (-not ([IO.File]::ReadAllLines($checksumPath) -match "^$checksum [ *]mcpc\.py$")) {
            throw "mcpc.py does not match its checksum in SHA256SUMS; nothing was installed`nhint: download the release again"
        }
    }

    function Install-File([string]$name) {
        $source, $destination = (Join-Path $tempDirectory $name), (Join-Path $installDirectory $name)
        if ($name -eq 'mcpc.exe' -and [IO.File]::Exists($destination)) {
            $newContent, $oldContent = $source, $destination | ForEach-Object { [Convert]::ToBase64String([IO.File]::ReadAllBytes($_)) }
            if ($newContent -ceq $oldContent) { return }  # usually unchanged, and a running .exe cannot be replaced
        }
        if ($null -eq (Get-Output $python '-IS', '-c', 'import os, sys; os.replace(*sys.argv[1:])', $source, $destination)) {
            throw "cannot replace '$destination'`nhint: stop the processes that use the file, then run the installer again"
        }
    }

    # Replace the installed executable only after the new one has run successfully.
    function Install-Executable {
        $files = @(if ($isWindowsHost) { 'mcpc.pyz' } else { 'mcpc' })
        $null = Get-Output $python '-IS', (Join-Path $tempDirectory 'mcpc.py'), '_pack', (Join-Path $tempDirectory $files[0]), '--no-daemon'
        if ($isWindowsHost) {
            [IO.File]::WriteAllText((Join-Path $tempDirectory 'launcher.py'), $launcherBuilderSource)
            $files = @("$(Get-Output $python '-IS', (Join-Path $tempDirectory 'launcher.py'))") + $files
        }
        $version = Get-Output (Join-Path $tempDirectory $files[0]) 'version', '--no-daemon'
        if (-not $version) { throw "the new mcpc does not run on $python; nothing was installed`nhint: set MCPC_PYTHON to another interpreter" }
        $files | ForEach-Object { Install-File $_ }
        if ($isWindowsHost) {
            'mcpc.exe', 'mcpc.cmd' -ne $files[0] | ForEach-Object { [IO.File]::Delete((Join-Path $installDirectory $_)) }
        }
        Write-Summary $version @($files | ForEach-Object { Join-Path $installDirectory $_ })
    }

    function Format-StringLiteral([string]$text) { "'" + $text.Replace("'", "''") + "'" }

    function Write-Summary([string]$version, [string[]]$paths) {
        "Installed $version as $($paths[0]), on $python"
        $resolvedCommand = Get-Command mcpc -CommandType Application, ExternalScript -ErrorAction Ignore | Select-Object -First 1
        if (("$env:PATH".Split([IO.Path]::PathSeparator) -replace '[\\/]$') -contains $installDirectory) {
            if ($resolvedCommand -and $resolvedCommand.Source -ne $paths[0]) { "warning: another mcpc executable comes first on PATH: $($resolvedCommand.Source)" }
        } elseif ($isWindowsHost) {
            'hint: the directory is not on PATH; run this command, then open a new window:'
            "  [Environment]::SetEnvironmentVariable('Path', $(Format-StringLiteral "$installDirectory;") + [Environment]::GetEnvironmentVariable('Path', 'User'), 'User')"
        } else {
            'hint: the directory is not on PATH; add this line to your profile:'
            "  `$env:PATH = $(Format-StringLiteral "${installDirectory}:") + `$env:PATH"
        }
        'To upgrade, run the installer again. To uninstall:'
        "  & $(Format-StringLiteral $paths[0]) daemon stop; Remove-Item -LiteralPath $(($paths | ForEach-Object { Format-StringLiteral $_ }) -join ', ')"
    }

    $python = Find-Python
    $installDirectory = if ($env:MCPC_INSTALL_DIR) { $env:MCPC_INSTALL_DIR } else { Join-Path $HOME '.local/bin' }
    $installDirectory = $ExecutionContext.SessionState.Path.GetUnresolvedProviderPathFromPSPath($installDirectory) -replace '[\\/]$'
    Assert-TargetReplaceable

    # Build in the installation directory, so that the last step is an atomic rename.
    $tempDirectory = Join-Path $installDirectory ".mcpc.$([IO.Path]::GetRandomFileName())"
    try { $null = [IO.Directory]::CreateDirectory($tempDirectory) } catch {
        throw "cannot write to directory '$installDirectory'`nhint: set MCPC_INSTALL_DIR to a writable directory"
    }
    try {
        Assert-DirectoryAllowsExecution
        Get-Source
        Assert-Checksum
        Install-Executable
    } finally {
        [IO.Directory]::Delete($tempDirectory, $true)
    }
} $PSScriptRoot
